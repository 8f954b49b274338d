name: math500
