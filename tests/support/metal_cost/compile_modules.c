// Compiles the SPIR-V files in argv with the first OpenCL device. Mesa prints the machine code.
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char** argv) {
  static char buffer[1 << 23];
  setvbuf(stdout, NULL, _IOLBF, 0);  // Keeps stdout in order with stderr.
  cl_platform_id platform;
  cl_device_id device;
  if (clGetPlatformIDs(1, &platform, NULL) ||
      clGetDeviceIDs(platform, CL_DEVICE_TYPE_GPU, 1, &device, NULL)) {
    puts("Mesa provides no OpenCL device.");
    return 1;
  }
  cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
  for (int i = 1; i < argc; ++i) {
    printf("MODULE %s\n", argv[i]);
    const size_t size = fread(buffer, 1, sizeof(buffer), fopen(argv[i], "rb"));
    cl_program program = clCreateProgramWithIL(context, buffer, size, NULL);
    // Metal flushes float32 subnormals too.
    if (clBuildProgram(program, 1, &device, "-cl-denorms-are-zero", NULL, NULL)) {
      clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_LOG, sizeof(buffer), buffer, NULL);
      puts(buffer);
      return 1;
    }
  }
  _Exit(0);  // The driver's destructors would call into the absent GPU.
}
