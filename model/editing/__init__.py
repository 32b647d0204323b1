"""Editing a graph as it is drawn: what each gesture does to the document, with no Qt."""
