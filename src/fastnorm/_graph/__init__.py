"""A whole model as one native program: the IR, its rewrite rules, and its lowering onto the planners."""
