"""The training arguments, and the mixins that make up the trainers."""
