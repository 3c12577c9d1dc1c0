"""What the tests share. Nothing here uses the product's code, except to run it."""
