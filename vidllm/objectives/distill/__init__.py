"""Distillation from a teacher, on the data's answers or on the student's own."""
