package com.alibaba.datax.common.spi;

import com.alibaba.datax.common.util.Configuration;
import java.util.Map;

/** A compile-time stub of DataX's interface. It is not packaged in the jar. */
public interface Hook {
    String getName();

    void invoke(Configuration job, Map<String, Number> counters);
}
