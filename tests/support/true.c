/* /bin/true, for tests that run under an emulator. The plugin preloads itself into it. */
int main(void)
{
    return 0;
}
