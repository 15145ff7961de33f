/* An ACPI power meter that reads 437 W. */
DefinitionBlock ("", "SSDT", 2, "SJOULE", "METER", 1)
{
    Device (\_SB.PMI0)
    {
        Name (_HID, "ACPI000D")
        Name (_PMC, Package ()
        {
            1, 0, 0,            /* it measures, in milliwatts, at the input */
            99000, 1000,        /* accuracy, and milliseconds between samples */
            1000, 1000,         /* the least and most milliseconds of an average */
            0xFFFFFFFF, 0, 0, 0, /* no hysteresis, and no cap */
            "Model", "Serial", "Test"
        })
        Method (_PMM) { Return (437000) }
        Method (_GAI) { Return (1000) }
        Method (_PMD) { Return (Package () { \_SB }) }
    }
}
