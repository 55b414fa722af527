cmake_minimum_required(VERSION 3.18)
project(hotseat_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# routines.cpp is compiled once per instruction set, and the module picks one at run time.
function(add_routines name source)
  add_library(${name} OBJECT ${source})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(${name} PRIVATE ROUTINES=${name}_routines)
  # Contraction is off, or the compiler could fuse a multiply and an add in only some tile shapes, and change the bits.
  target_compile_options(${name} PRIVATE -O3 -Wall -Wno-psabi -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

nanobind_add_module(_native NOMINSIZE
  module.cpp cpu.cpp cpu_attention.cpp cpu_experts.cpp cpu_linear.cpp cpu_low_rank.cpp cpu_recurrent.cpp pool.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)
add_routines(portable routines.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_routines(avx2 routines.cpp -mavx2 -mfma -mf16c)
  # The headers that avx512.cpp shares have routines that it does not call.
  add_routines(avx512 avx512.cpp -mavx512bw -mavx512vnni -mfma -mf16c -Wno-unused-function)
  target_compile_definitions(_native PRIVATE WITH_AVX2)
endif()

install(TARGETS _native LIBRARY DESTINATION hotseat_kernels/cpu)
