"""A pytest plugin that lets tests written for tensors run on arrays, where there is no torch."""

import batchwire
from batchwire._loader import loader

batchwire.Tensors = loader.Tensors = batchwire.Arrays
