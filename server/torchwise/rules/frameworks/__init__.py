"""Lightning, Accelerate, Hugging Face and the libraries around them."""
