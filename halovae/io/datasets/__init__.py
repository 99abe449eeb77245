"""`encode-all` and `decode-all`: whole data sets, on one device, on several, or on Ray."""
