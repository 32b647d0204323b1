"""Work on another machine, through the system's `ssh`.

`link` is this side. It sends `bootstrap`, which unpacks a copy of the runtime there and starts `server`. Requests go as
pickles, since the far side runs our code anyway. Replies are JSON and raw bytes, and nothing in them is executed.
"""
