name: math
