name: largest
