# Builds and installs the program, and offers the header as marvin::marvin. compile.sh does the finding and compiling.
cmake_minimum_required(VERSION 3.21)

file(STRINGS marvin.hpp version REGEX "kVersion = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(marvin VERSION ${version} LANGUAGES NONE)

include(cmake/marvin-config.cmake)
if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

set(program ${PROJECT_BINARY_DIR}/bin/marvin)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_custom_command(OUTPUT ${program} COMMAND ${marvin_compile} -o ${program}
                   DEPENDS compile.sh marvin.cu marvin.hpp USES_TERMINAL VERBATIM)
add_custom_target(program ALL DEPENDS ${program})

include(CMakePackageConfigHelpers)
write_basic_package_version_file(marvin-config-version.cmake COMPATIBILITY SameMinorVersion ARCH_INDEPENDENT)

# share/marvin is laid out as the checkout is, so compile.sh and the package work from there too.
install(PROGRAMS ${program} DESTINATION bin COMPONENT program)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
install(FILES marvin.hpp DESTINATION include)
install(FILES marvin.hpp marvin.cu README.md CHANGELOG.md LICENSE DESTINATION share/marvin)
install(PROGRAMS compile.sh DESTINATION share/marvin)
install(DIRECTORY cmake docs models DESTINATION share/marvin USE_SOURCE_PERMISSIONS PATTERN __pycache__ EXCLUDE)
install(DIRECTORY examples DESTINATION share/marvin FILES_MATCHING PATTERN *.cu PATTERN *.json)
install(FILES ${PROJECT_BINARY_DIR}/marvin-config-version.cmake DESTINATION share/marvin/cmake)

set(CPACK_GENERATOR TGZ)
include(CPack)
