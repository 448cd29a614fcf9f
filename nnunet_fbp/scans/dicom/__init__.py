"""DICOM: sorting files into series, stacking their slices, and writing segmentations."""
