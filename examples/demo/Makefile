# The asan mode adds its flags to CFLAGS and LDFLAGS.
.PHONY: library
library:
	$(CC) $(CFLAGS) -shared -fPIC vector.c -o "$${VECTOR_LIBRARY:-libvector.so}" $(LDFLAGS)
