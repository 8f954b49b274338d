template: "{problem}\n\nWrite the complete solution in Python, in one code block. Use only the standard library.\n"
