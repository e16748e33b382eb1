"""Networks that find people in a picture, for `tbps.footage`."""
