"""The white point, the pixel classes (tissue, folds, pen, borders) and the stain type of a source."""
