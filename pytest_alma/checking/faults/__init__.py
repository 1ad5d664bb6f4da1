"""Why a conversion failed."""
