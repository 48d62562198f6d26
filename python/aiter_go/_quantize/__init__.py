"""Converting a model: which layers (`plan`), by which method (`nearest`), and putting them in place (`convert`)."""
