"""All that leans on other libraries' inner workings. Each module imports its library, so import it only when needed."""
