"""Reading and writing arrays at the places that other arrays name. These operations have no public function."""
