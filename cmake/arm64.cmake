# The toolchain with which scripts/build-arm64 compiles for arm64. Debian's libraries for that
# architecture are unpacked in the build's folder.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_SYSROOT ${ARM64_ROOT})
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ARM64_ROOT)

# The compiler would prefer its own copy of the C library, which is older than the one unpacked.
set(CMAKE_C_STANDARD_INCLUDE_DIRECTORIES
  ${ARM64_ROOT}/usr/include/aarch64-linux-gnu ${ARM64_ROOT}/usr/include)
set(CMAKE_EXE_LINKER_FLAGS_INIT "-B\"${ARM64_ROOT}/usr/lib/aarch64-linux-gnu\"")

set(ENV{PKG_CONFIG_SYSROOT_DIR} ${ARM64_ROOT})
set(ENV{PKG_CONFIG_LIBDIR} ${ARM64_ROOT}/usr/lib/aarch64-linux-gnu/pkgconfig)

# FindMPI would ask this machine's mpicc.
set(openmpi ${ARM64_ROOT}/usr/lib/aarch64-linux-gnu/openmpi)
set(MPI_C_HEADER_DIR ${openmpi}/include CACHE PATH "")
set(MPI_C_LIB_NAMES mpi CACHE STRING "")
set(MPI_mpi_LIBRARY ${openmpi}/lib/libmpi.so CACHE FILEPATH "")
