/* A libcuda.so.1 with no entry point of its own: each is looked up in stub_driver.py. */

void *(*look_up)(const char *name);

int cuGetProcAddress_v2(const char *name, void **entry, int version, long flags, int *status) {
    *entry = look_up(name);
    if (status) *status = 0;
    return 0;
}

/* These two are found by name. */
int init_status;

int cuInit(unsigned flags) { return init_status; }

int cuDriverGetVersion(int *version) {
    *version = 13000;
    return 0;
}
