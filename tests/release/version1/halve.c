float halve(float v) { return v / 2; }
