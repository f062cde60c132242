/*
 * The identity of this build: eight hexadecimal digits, from cmake/identity.cmake. The program's is
 * a hash of its sources, and tells whether two nodes or ranks can talk to each other, whatever
 * their architectures. The CUDA module's also covers its flags and compilers, which decide its
 * bits.
 */
#pragma once

extern __attribute__((visibility("hidden"))) const char mu_build_identity[];
