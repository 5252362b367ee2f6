"""Where each library's array lies: in which file or store, and under which name.

No library has a public way to say this, so what they keep in private attributes is read here.
"""

import itertools
import os
import pathlib
import posixpath
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from convws._arrays.files import file_identity, memory_map_of
from convws._arrays.out_of_core import is_instance

_PATHS = (str, os.PathLike)
_SCIPY_VARIABLE = "xarray.backends.scipy_.ScipyArrayWrapper"
_NIFTI_PROXY = "nibabel.arrayproxy.ArrayProxy"


class FileLocation(NamedTuple):
    container: Hashable  # a file, a directory or a store
    name: str | None = ""  # the array's name in the container; None if it could be any


def is_group_or_path(value: Any) -> bool:
    return isinstance(value, _PATHS) or is_instance(
        value, "h5py.Group", "netCDF4.Dataset", "zarr.Group"
    )


def is_library_array(value: Any) -> bool:
    """Whether `locations_of` locates it fully, so that its members need not be searched."""
    return isinstance(value, np.ndarray) or is_instance(
        value, "zarr.Array", "h5py.Dataset", "netCDF4.Variable", _NIFTI_PROXY, _SCIPY_VARIABLE
    )


def locations_of(array: Any) -> list[FileLocation]:
    """Return the array's location by each name that it has, and then those of its sources."""
    if isinstance(array, _PATHS):
        return [FileLocation(file_identity(array), None)]
    if isinstance(array, np.ndarray):
        mapped = memory_map_of(array)
        return [] if mapped is None else [FileLocation(mapped.file, None)]
    if is_instance(array, "zarr.Array"):
        return _zarr_locations(array.store, array.path)
    if is_instance(array, "zarr.Group"):
        return [FileLocation(_zarr_locations(array.store, array.path)[0].container, None)]
    if is_instance(array, "h5py.Group") and array.id.valid:
        return [FileLocation(_hdf5_identity(array.file), None)]
    if is_instance(array, "netCDF4.Dataset") and _is_open(array):
        return [FileLocation(file_identity(array.filepath()), None)]
    if is_instance(array, "h5py.Dataset") and array.id.valid:
        return _hdf5_locations(array)
    if is_instance(array, "netCDF4.Variable") and _is_open(group := array.group()):
        return [
            FileLocation(file_identity(group.filepath()), posixpath.join(group.path, array.name))
        ]
    locations = [FileLocation(id(array))]
    if is_instance(array, _NIFTI_PROXY):
        path, name = array.file_like, None
    elif is_instance(array, _SCIPY_VARIABLE):
        path = getattr(array.datastore._manager, "_args", [None])[0]
        name = f"/{array.variable_name}"
    else:
        return locations
    if isinstance(path, _PATHS):
        locations.append(FileLocation(file_identity(path), name))
    return locations


def _is_open(group: Any) -> bool:
    return bool(group.isopen()) if group.parent is None else _is_open(group.parent)


def _hdf5_identity(file: Any) -> Hashable:
    """A descriptor is surer than a name, which may be relative to an earlier working directory."""
    return file_identity(file.id.get_vfd_handle() if file.driver == "sec2" else file.filename)


def _hdf5_locations(dataset: Any) -> list[FileLocation]:
    own = dataset.file.filename
    locations = [FileLocation(dataset.id), FileLocation(_hdf5_identity(dataset.file), dataset.name)]
    locations += [FileLocation(file_identity(path), None) for path, *_ in dataset.external or ()]
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        beside = os.path.join(os.path.dirname(own), source.file_name)
        paths = [own] if source.file_name == "." else [beside, source.file_name]
        locations += [FileLocation(file_identity(path), None) for path in paths]
    return locations


def _zarr_locations(store: Any, path: str) -> list[FileLocation]:
    """`DirectoryStore`, `FSStore` and the stores that are mappings are those of Zarr 2."""
    for name in ("_store", "_store_dict", "_mutable_mapping"):
        if hasattr(store, name):  # a wrapper of another store, or of a dictionary
            return _zarr_locations(getattr(store, name), path)
    if is_instance(store, "zarr.storage.LocalStore"):
        return _directory_locations(store.root, path)
    if is_instance(store, "zarr.storage.DirectoryStore"):
        return _directory_locations(store.path, path)
    if is_instance(getattr(store, "store", None), "obstore.store.LocalStore"):
        return _directory_locations(store.store.prefix or "/", path)
    if is_instance(store, "zarr.storage.FsspecStore", "zarr.storage.FSStore"):
        return _fsspec_locations(store.fs, posixpath.join(store.path, path))
    if is_instance(store, "zarr.storage.ZipStore"):
        return [FileLocation(file_identity(store.path), path)]
    return [FileLocation(id(store) if isinstance(store, Mapping) else str(store), path)]


def _fsspec_locations(system: Any, path: str) -> list[FileLocation]:
    if is_instance(system, "fsspec.implementations.dirfs.DirFileSystem"):
        return _fsspec_locations(system.fs, posixpath.join(system.path, path.lstrip("/")))
    if (inner := getattr(system, "sync_fs", None) or getattr(system, "fs", None)) is not None:
        return _fsspec_locations(inner, path)
    if is_instance(system, "fsspec.implementations.zip.ZipFileSystem"):
        archive = getattr(system.of, "path", str(system.of))
        return [FileLocation(file_identity(archive), path.strip("/"))]
    if "file" in system.protocol:
        return _directory_locations(system._strip_protocol(path))
    return [FileLocation(system.protocol, posixpath.normpath(system._strip_protocol(path)))]


def _directory_locations(*parts: Any) -> list[FileLocation]:
    """Return a Zarr array's own directory, and then its place in each group above it."""
    directory = pathlib.Path(*parts).resolve()
    groups = itertools.takewhile(_is_zarr_group, directory.parents)
    return [
        FileLocation(file_identity(each), str(directory.relative_to(each)))
        for each in (directory, *groups)
    ]


def _is_zarr_group(directory: pathlib.Path) -> bool:
    return os.path.exists(directory / "zarr.json") or os.path.exists(directory / ".zgroup")
