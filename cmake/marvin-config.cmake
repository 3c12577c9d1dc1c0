# Defines marvin::marvin, with the flags and libraries that compile.sh would use on this machine.
set(MARVIN_OPTIONS "" CACHE STRING "Switches for compile.sh, such as --precision float or --cudnn DIR")

function(marvin_add_target)
  get_filename_component(root ${CMAKE_CURRENT_FUNCTION_LIST_DIR} DIRECTORY)
  separate_arguments(switches UNIX_COMMAND "${MARVIN_OPTIONS}")
  set(compile ${root}/compile.sh ${switches})
  if(CMAKE_CUDA_COMPILER) # The libraries must suit the project's own nvcc.
    cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH bin)
    list(PREPEND compile ${CMAKE_COMMAND} -E env CUDA_HOME=${bin}/..)
  endif()
  set(marvin_compile ${compile} PARENT_SCOPE)

  execute_process(COMMAND ${compile} --dry-run OUTPUT_VARIABLE printed ERROR_VARIABLE problem RESULT_VARIABLE failed
                  OUTPUT_STRIP_TRAILING_WHITESPACE WORKING_DIRECTORY /) # In the checkout it prints relative paths.
  if(failed)
    set(marvin_FOUND FALSE PARENT_SCOPE)
    set(marvin_NOT_FOUND_MESSAGE "${problem}" PARENT_SCOPE)
    if(NOT CMAKE_FIND_PACKAGE_NAME)
      message(FATAL_ERROR "${problem}")
    endif()
    return()
  endif()
  string(REGEX MATCH "[^\n]*$" command "${printed}")
  separate_arguments(words UNIX_COMMAND "${command}")
  list(TRANSFORM words REPLACE "\"" "") # Only nvcc needs these quotes.
  string(REGEX REPLACE ";(-isystem|-include);([^;]*)" ";SHELL:\\1 \"\\2\"" words "${words}")

  # Architectures and optimisation are left to the project. Folders keep their -I, which outranks the toolkit's own.
  add_library(marvin::marvin INTERFACE IMPORTED GLOBAL)
  target_compile_features(marvin::marvin INTERFACE cxx_std_20)
  target_compile_options(marvin::marvin INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
  foreach(word IN LISTS words)
    if(word MATCHES "^-D(.*)")
      target_compile_definitions(marvin::marvin INTERFACE ${CMAKE_MATCH_1})
    elseif(word MATCHES "^(-I|SHELL:)")
      target_compile_options(marvin::marvin INTERFACE ${word})
    elseif(word MATCHES "^(-Xlinker=|-Wl,)(.*)")
      target_link_options(marvin::marvin INTERFACE LINKER:${CMAKE_MATCH_2})
    elseif(word MATCHES "^-L(.*)")
      target_link_directories(marvin::marvin INTERFACE ${CMAKE_MATCH_1})
    elseif(word MATCHES "^(-l[:a-z]|-pthread$)" AND NOT word STREQUAL "-lineinfo")
      target_link_libraries(marvin::marvin INTERFACE ${word})
    endif()
  endforeach()
endfunction()

if(NOT TARGET marvin::marvin)
  marvin_add_target()
endif()
