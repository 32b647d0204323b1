"""Kernel IR: SSA values, structured regions and explicit memory. `ops` lists what it can say."""
