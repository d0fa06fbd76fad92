# Builds a replay program for each runtime that CMAKE_PREFIX_PATH leads to.
cmake_minimum_required(VERSION 3.20)
project(policy_replay CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(nlohmann_json REQUIRED)
add_library(replay OBJECT replay.cpp)
target_link_libraries(replay PUBLIC nlohmann_json::nlohmann_json)

find_path(ONNXRUNTIME_INCLUDE onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ONNXRUNTIME_LIBRARY onnxruntime)
if(ONNXRUNTIME_INCLUDE AND ONNXRUNTIME_LIBRARY)
  add_executable(replay_onnxruntime onnxruntime_policy.cpp)
  target_include_directories(replay_onnxruntime SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
  # conda-forge's build needs the C++ library beside it, which may be newer than the compiler's.
  cmake_path(GET ONNXRUNTIME_LIBRARY PARENT_PATH ONNXRUNTIME_FOLDER)
  target_link_directories(replay_onnxruntime PRIVATE ${ONNXRUNTIME_FOLDER})
  target_link_libraries(replay_onnxruntime PRIVATE replay ${ONNXRUNTIME_LIBRARY})
endif()

# Not find_package(Torch): with PyPI's CUDA build, that demands a CUDA toolkit even of a program for the CPU.
find_path(TORCH_INCLUDE torch/script.h)
find_library(TORCH_LIBRARY torch_cpu)
find_library(C10_LIBRARY c10)
if(TORCH_INCLUDE AND TORCH_LIBRARY AND C10_LIBRARY)
  add_executable(replay_libtorch libtorch_policy.cpp)
  target_include_directories(replay_libtorch SYSTEM PRIVATE ${TORCH_INCLUDE} ${TORCH_INCLUDE}/torch/csrc/api/include)
  target_link_libraries(replay_libtorch PRIVATE replay ${TORCH_LIBRARY} ${C10_LIBRARY})
endif()

if(NOT TARGET replay_onnxruntime AND NOT TARGET replay_libtorch)
  message(FATAL_ERROR "Found neither ONNX Runtime nor LibTorch. Add its folder to CMAKE_PREFIX_PATH.")
endif()
