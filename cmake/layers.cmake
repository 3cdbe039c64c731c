# Builds src/<folder> as the static library <last part of folder>_layer.
#
# src/ itself is on no include path. Each layer exports a folder that holds one link, to its own
# sources, so including a header of a layer that is not in USES fails to compile.
function(add_layer folder)
  cmake_parse_arguments(ARG "" "" "USES;PRIVATE" ${ARGN})
  get_filename_component(name ${folder} NAME)
  set(root ${PROJECT_BINARY_DIR}/layers/${name})
  get_filename_component(parent ${root}/${folder} DIRECTORY)
  file(MAKE_DIRECTORY ${parent})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/src/${folder} ${root}/${folder} SYMBOLIC)

  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/${folder}/*.cpp src/${folder}/*.h)
  add_library(${name}_layer STATIC ${sources})
  set_target_properties(${name}_layer PROPERTIES LINKER_LANGUAGE CXX)
  target_include_directories(${name}_layer PUBLIC ${root} ${PROJECT_SOURCE_DIR}/include)
  target_compile_options(${name}_layer PRIVATE -fno-semantic-interposition)
  target_link_libraries(${name}_layer PUBLIC ${ARG_USES} PRIVATE ${ARG_PRIVATE})
  precompile_common_headers(${name}_layer)
  set_property(GLOBAL APPEND PROPERTY SHARDWISE_LAYERS ${name}_layer)
endfunction()

# The shared library that users link. It exposes include/ alone.
function(add_library_of_all_layers name)
  get_property(layers GLOBAL PROPERTY SHARDWISE_LAYERS)
  list(TRANSFORM layers REPLACE "(.+)" "$<TARGET_OBJECTS:\\1>" OUTPUT_VARIABLE objects)
  add_library(${name} SHARED ${objects})
  add_library(shardwise::${name} ALIAS ${name})
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
  target_compile_features(${name} PUBLIC cxx_std_20)
  target_include_directories(${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${name} PRIVATE ${layers})
endfunction()
