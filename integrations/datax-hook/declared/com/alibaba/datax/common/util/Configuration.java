package com.alibaba.datax.common.util;

/** A compile-time stub of DataX's class, with the one method that the hook calls. It is not packaged in the jar. */
public abstract class Configuration {
    /** Returns the value at the dot-separated `path`, or null if there is none. */
    public abstract String getString(String path);
}
