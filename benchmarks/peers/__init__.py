"""The workloads as the users of other libraries would write them. A library that lacks a function sits that one out."""
