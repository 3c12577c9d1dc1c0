// The marvin program. Build it with ./compile.sh.
#include "marvin.hpp"

int main(int argc, char** argv) { return marvin::command_line(argc, argv); }
