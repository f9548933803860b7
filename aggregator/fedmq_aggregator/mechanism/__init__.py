"""Who counts and who is paid: screening, weights, valuation, pay, and how α, β and γ move."""
