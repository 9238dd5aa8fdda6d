"""Colour spaces by the code numbers of H.273, which video, AVIF and HEIC use."""

# PQ and HLG, and the matrices from BT.2020 and Display P3 to sRGB, in linear light.
HDR_TRANSFERS = 16, 18
WIDE_PRIMARIES = {
    9: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),
    12: ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0983)),
}
