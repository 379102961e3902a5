"""Folders of images: decoding, preprocessing, and subfolders as classes."""
