"""The process in which the editor compiles and runs, so that nothing slow, endless or fatal happens in its own."""
