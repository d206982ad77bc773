cmake_minimum_required(VERSION 3.18)
project(forerun LANGUAGES CXX)

option(FORERUN_SANITIZE "Build with AddressSanitizer" OFF)
option(FORERUN_DIGEST "Build only the program that checks kernels without Python" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

add_library(core STATIC
  csrc/runtime/attention.cpp csrc/runtime/batch.cpp csrc/runtime/cache.cpp csrc/runtime/cache_shape.cpp
  csrc/runtime/dispatch.cpp csrc/runtime/experts.cpp csrc/runtime/matrix.cpp csrc/runtime/memory.cpp
  csrc/runtime/pages.cpp csrc/runtime/pool.cpp csrc/runtime/program.cpp csrc/runtime/recurrent.cpp
  csrc/sampling.cpp csrc/isa/portable.cpp)
target_include_directories(core PUBLIC csrc)
target_link_libraries(core PUBLIC Threads::Threads)
# The compiler may not fuse a multiply and an add: each instruction set must round alike.
target_compile_options(core PUBLIC -ffp-contract=off -fno-math-errno -fno-strict-aliasing
  PRIVATE -Wall -Wextra)
if(FORERUN_SANITIZE)
  target_compile_options(core PUBLIC -fsanitize=address -O1 -g1 -fno-omit-frame-pointer)
  target_link_options(core PUBLIC -fsanitize=address)
endif()

# Only these files get wider instructions, and dispatch.cpp calls them only where they can run.
function(add_isa name)
  target_sources(core PRIVATE csrc/isa/${name}.cpp)
  set_source_files_properties(csrc/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()
if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_isa(avx2 ${avx2})
  add_isa(avx512 ${avx512})
  add_isa(avx512bf16 ${avx512} -mavx512bf16)
  target_compile_definitions(core PRIVATE FORERUN_X86)
elseif(processor MATCHES "^(aarch64|arm64)$")
  add_isa(neon -march=armv8.2-a+dotprod)
  target_compile_definitions(core PRIVATE FORERUN_ARM)
endif()

if(FORERUN_DIGEST)
  add_executable(digest tests/kernels/digest.cpp)
  target_link_libraries(digest PRIVATE core)
else()
  find_package(Python 3.11 COMPONENTS Interpreter Development.Module REQUIRED)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_kernels csrc/module.cpp)
  target_link_libraries(_kernels PRIVATE core)
  install(TARGETS _kernels LIBRARY DESTINATION forerun)
endif()
