from hidekit.figures.saving import export
