"""Any causal model that transformers loads. Only `loading` can be imported without torch."""
