find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED)
find_package(fmt REQUIRED)
find_package(hwy REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(ZLIB REQUIRED)
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)  # without it, a job has one process

# These ship no CMake package, or (oneDNN on Debian) one that demands OpenCL's headers.
function(import_library target header)
  add_library(${target} INTERFACE IMPORTED)
  find_path(${target}_INCLUDE_DIR ${header} REQUIRED)
  target_include_directories(${target} INTERFACE ${${target}_INCLUDE_DIR})
  if(ARGN)
    find_library(${target}_LIBRARY ${ARGN} REQUIRED)
    target_link_libraries(${target} INTERFACE ${${target}_LIBRARY})
  endif()
endfunction()

import_library(onednn oneapi/dnnl/dnnl.h dnnl)
import_library(hwloc hwloc.h hwloc)
import_library(xxhash_headers xxhash.h)
