cmake_minimum_required(VERSION 3.25)
project(muond VERSION 0.1.0 LANGUAGES C)

option(MUOND_WERROR "Treat warnings as errors" OFF)
option(MUOND_TESTS "Build the tests" OFF)
set(MUOND_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_FLAGS_RELWITHDEBINFO "-O2 -g") # assertions stay in
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON) # for clang-tidy, and for the CUDA module's identity
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_compile_definitions(_GNU_SOURCE MUOND_VERSION="${PROJECT_VERSION}")
# The first three keep a run's bits the same with any compiler, architecture and CFLAGS.
set(MUOND_C_OPTIONS -fno-fast-math -ffp-contract=off -fsigned-char
    -Wall -Wextra -Wshadow -Wformat=2 -Wvla -Wstrict-prototypes
    -Wmissing-prototypes -Wno-unused-parameter -Wno-missing-field-initializers
    $<$<BOOL:${MUOND_WERROR}>:-Werror>)
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${MUOND_C_OPTIONS}>")
if(MUOND_SANITIZE)
  add_compile_options(-fsanitize=${MUOND_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${MUOND_SANITIZE})
endif()

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(MPI REQUIRED COMPONENTS C)
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(HWLOC REQUIRED IMPORTED_TARGET hwloc>=2.3)
pkg_check_modules(LIBUV REQUIRED IMPORTED_TARGET libuv)
pkg_check_modules(SODIUM REQUIRED IMPORTED_TARGET libsodium)
pkg_check_modules(CURL REQUIRED IMPORTED_TARGET libcurl>=7.88)
pkg_check_modules(EXPAT REQUIRED IMPORTED_TARGET expat)

include(cmake/identity.cmake)

add_subdirectory(lib)
add_subdirectory(proto)
add_subdirectory(daemon)
add_subdirectory(clients/muonctl)
add_subdirectory(packaging)
if(MUOND_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
