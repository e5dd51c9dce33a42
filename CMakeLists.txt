cmake_minimum_required(VERSION 3.18)
project(paddock LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

add_library(paddock_core STATIC
  csrc/dispatch.cpp
  csrc/thread_pool.cpp
  csrc/tile_trial.cpp
  csrc/ops/attention.cpp
  csrc/ops/delta_rule.cpp
  csrc/ops/elementwise.cpp
  csrc/ops/experts.cpp
  csrc/ops/keep_outputs.cpp
  csrc/ops/linear.cpp
  csrc/isa/portable.cpp)
target_link_libraries(paddock_core PUBLIC Threads::Threads)
# Bit-identical results need every float operation to be the one that the source names.
target_compile_options(paddock_core PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra)

# Only these files get wider instructions; dispatch.cpp picks among them at run time.
function(add_instruction_set name)
  target_sources(paddock_core PRIVATE csrc/isa/${name}.cpp)
  set_source_files_properties(csrc/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
else()
  set(processor ${CMAKE_SYSTEM_PROCESSOR})
endif()
if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  add_instruction_set(avx2 -mavx2 -mfma)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprfchw)
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_vnni ${avx512} -mavx512vnni)
  # Assemblers from before 2021 do not know AVX-VNNI.
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles([[int main() { asm("{vex} vpdpbusd %ymm0, %ymm0, %ymm0"); }]]
    ASSEMBLES_AVX_VNNI)
  if(ASSEMBLES_AVX_VNNI)
    add_instruction_set(avx_vnni -mavx2 -mfma -mprfchw)
    target_compile_definitions(paddock_core PRIVATE PADDOCK_AVX_VNNI)
  endif()
  check_cxx_source_compiles([[int main() { asm("tdpbsud %tmm2, %tmm1, %tmm0"); }]] ASSEMBLES_AMX)
  if(ASSEMBLES_AMX AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_compile_definitions(paddock_core PRIVATE PADDOCK_AMX)
  endif()
elseif(processor MATCHES "^(aarch64|arm64)$")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
endif()

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_kernels NOMINSIZE csrc/bindings.cpp)
  target_link_libraries(_kernels PRIVATE paddock_core)
  install(TARGETS _kernels LIBRARY DESTINATION paddock/engine)
else()
  # Needs no Python, so that it can run under an emulator or a sanitizer.
  add_executable(kernel_tests
    csrc/tests/attention.cpp
    csrc/tests/delta_rule.cpp
    csrc/tests/elementwise.cpp
    csrc/tests/linear.cpp
    csrc/tests/main.cpp)
  target_compile_definitions(paddock_core PRIVATE PADDOCK_EMULATED_AMX)
  target_link_libraries(kernel_tests PRIVATE paddock_core)
endif()
