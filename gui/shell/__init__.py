"""The main window: its tabs, commands, menus, docks and files."""
