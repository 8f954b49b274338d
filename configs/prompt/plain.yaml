template: "{problem}"
