template: "{problem}"
chat: false
