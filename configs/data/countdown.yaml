name: countdown
