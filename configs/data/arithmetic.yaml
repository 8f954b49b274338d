name: arithmetic
