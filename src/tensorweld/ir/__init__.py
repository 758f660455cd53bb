"""The four representations (graph, kernel, loop, plan) and the algebra of sizes under them."""
