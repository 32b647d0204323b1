"""Array IR: immutable, typed, hash-consed expressions over loops. `node` lists the forms."""
