# The default: it asks for a solution step by step, with the final answer in \boxed{}.
