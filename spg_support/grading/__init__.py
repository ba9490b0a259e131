"""From a model's text to a verdict. Start with answers.py."""
